"""Shortcuts. Each is exact, and says what it supports. With all of them switched off, only the speed changes."""
