"""What a chat model says, parted into reasoning, text and tool calls."""
