"""The gateway: one OpenAI-compatible port in front of a box's lanes.

This package is copied into the gateway's image, so its imports are relative, and it uses nothing else of Seatrial.
"""
