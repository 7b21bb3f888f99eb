"""Trimming a log that grows while its end is copied."""

import os

from seatrial.runtimes import log_trimmer, process_logs


def test_a_line_that_is_cut_does_not_run_into_the_next(monkeypatch):
    process_logs.log_folder().mkdir(parents=True)
    log, sendfile = process_logs.log_file("chat"), os.sendfile
    log.write_text("first\n" * 20)

    def while_it_grows(*given):
        with log.open("a") as file:
            file.write("y" * 99 + "\n")
        return sendfile(*given)

    monkeypatch.setattr(log_trimmer, "MAX_BYTES", 100)
    monkeypatch.setattr(os, "sendfile", while_it_grows)
    log_trimmer.trim_while_written(*process_logs.trimmer_command("chat")[-2:])
    assert log.read_text() == ""
    log.write_text("the last line\n")
    assert process_logs.last_lines("chat", 1) == "the last line\n"
