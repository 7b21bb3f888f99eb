"""Seatrial for agents: its MCP server, and the tools that it serves."""
