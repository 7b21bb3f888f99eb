"""KV-cache scales. `scales` and `overlay` need no torch; `corpus`, `tap`, `calibration` and `scoring` do."""
