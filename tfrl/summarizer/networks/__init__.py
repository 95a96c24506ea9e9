"""The networks that implement the `Seq2Seq` protocol."""
