"""Conversations: their checks, their tokens under a chat template, and how a long one is shortened."""
