"""Embeddings and reranking scores from a server, validated as they are read."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from seatrial.base.errors import first_problem
from seatrial.client.api import BadReply, ServedModel, Server

Number = Annotated[float, Field(strict=True, gt=-1e300, lt=1e300)]


class _Row(BaseModel):
    index: int


class _Embedding(_Row):
    embedding: list[Number] = Field(min_length=1)


class _Score(_Row):
    relevance_score: Number


class _Embeddings(BaseModel):
    data: list[_Embedding]
    model: str | None = None


class _Scores(BaseModel):
    results: list[_Score]
    model: str | None = None


Row = TypeVar("Row", bound=_Row)
Body = TypeVar("Body", _Embeddings, _Scores)


def embed(server: Server, model: ServedModel, texts: Sequence[str]) -> list[list[float]]:
    reply = _post(server, model, "/v1/embeddings", {"input": list(texts)}, _Embeddings)
    vectors = [row.embedding for row in _in_order(reply.data, len(texts))]
    if len(set(map(len, vectors))) > 1:
        raise BadReply.form("the embeddings differ in length")
    return vectors


def rerank(server: Server, model: ServedModel, query: str, texts: Sequence[str]) -> list[float]:
    reply = _post(server, model, "/v1/rerank", {"query": query, "documents": list(texts)}, _Scores)
    return [row.relevance_score for row in _in_order(reply.results, len(texts))]


def _post(server: Server, model: ServedModel, path: str, body: dict[str, Any], form: type[Body]) -> Body:
    try:
        reply = form.model_validate(server.ask(path, {"model": model.id, **body}))
    except ValidationError as error:
        raise BadReply.form(first_problem(error, "its body")) from None
    if problem := model.mismatch(reply.model):
        raise BadReply(problem)
    return reply


def _in_order(rows: list[Row], count: int) -> list[Row]:
    if sorted(row.index for row in rows) != list(range(count)):
        raise BadReply.form(f"it does not have one row for each of the {count} texts")
    return sorted(rows, key=lambda row: row.index)
