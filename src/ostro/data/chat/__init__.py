"""Conversations: from records to messages, to text through a chat template, to tokens and their mask."""
