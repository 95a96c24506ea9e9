"""Channels, servers, limits, TLS and tokens for every gRPC service."""
