"""The connection to a server: its address, credentials, transport, retries and lease."""
