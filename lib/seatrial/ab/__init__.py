"""The A/B pipeline: its plan, measurements, decision rule, saved progress, downtime and adoption."""
