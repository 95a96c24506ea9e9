"""The critic's process: its gRPC service, its learner thread and that thread's watcher."""
