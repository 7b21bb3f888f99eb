"""The parts of an A/B: its plan, its rule, its saved progress, its downtime, and adopting a winner."""
