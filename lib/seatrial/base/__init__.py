"""What any part may use: errors, verdicts, files, secrets, running commands, the console, readers and statistics."""
