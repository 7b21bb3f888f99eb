"""One job each, runnable alone: `python -m seatrial.scripts.NAME`."""
