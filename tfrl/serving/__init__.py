"""`tfrl serve`, which answers calls with a trained model. Start reading at `service`."""
