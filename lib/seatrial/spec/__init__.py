"""What should be served, as data: boards, shapes, releases and the kinds of task."""
