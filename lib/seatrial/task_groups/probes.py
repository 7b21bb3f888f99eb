"""The tasks that measure a server or a model. Each takes the flags of its script."""

from seatrial.cli.script_task import ScriptTask

load = ScriptTask("load", "load_bench", "Measure throughput and latency under load.")
needle = ScriptTask("needle", "needle_probe", "Check that the model recalls a code from long prompts, and time them.")
calibrate = ScriptTask("calibrate", "kv_calibrate", "Measure a model's KV-cache scales, and score each cache format.")
quality = ScriptTask("quality", "quality_bench", "Score a lane on your own questions, or compare two lanes on them.")
