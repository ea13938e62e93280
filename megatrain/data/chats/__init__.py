"""Prompts, responses and chats, as tokens with the replies marked."""
