"""Conversations, chat templates, tool calls and verifiers."""
