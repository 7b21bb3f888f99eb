"""KV-cache calibration: the corpus, measuring scales, and scoring each cache format. It needs torch."""
