"""What a summary is paid."""
