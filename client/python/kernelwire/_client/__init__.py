"""The blocking client with its plans and streams, and what `aio` shares with them."""
