"""Channels, servers and limits for every gRPC service."""
