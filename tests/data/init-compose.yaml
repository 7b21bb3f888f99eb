x-common: &common
  restart: always
  environment:
    SWITCH: on
    TIME: 22:22
    HF_TOKEN: ${HF_TOKEN}

services:
  chat:
    <<: *common
    image: vllm/vllm-openai:v0.29.0
    depends_on: [vectors]
    cap_add: [IPC_LOCK]
    ports: ["${CHAT_PORT:-9100}:8000"]
    volumes: ["cache:/root/.cache/huggingface"]
    deploy:
      resources:
        limits: { memory: 32g }
        reservations:
          devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }]
    command: >
      acme/Writer-8B
      --served-model-name writer
      --max-model-len ${CHAT_LENGTH:-8192}
      --gpu-memory-utilization 0.70
      --speculative-config '{"method": "ngram", "limits": {"most": 3}}'
      --note '$$5 each'
  vectors:
    image: ghcr.io/ggml-org/llama.cpp:server-cuda
    ports: [{ target: 8080, published: 9200 }]
    volumes: [{ type: bind, source: ./gguf, target: /models }]
    environment:
      - LLAMA_ARG_MODEL=/models/bge.gguf
      - LLAMA_ARG_CTX_SIZE=2048
      - LLAMA_ARG_N_PARALLEL=2
      - LLAMA_ARG_EMBEDDINGS=true
  ui:
    image: acme/chat-page
    ports: ["3000:3000"]

volumes:
  cache:
