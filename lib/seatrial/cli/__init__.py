"""What tasks and scripts share: flags, JSON output and exit codes."""
