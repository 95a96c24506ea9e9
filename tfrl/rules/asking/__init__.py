"""`ask`: answers, confidences and proofs."""
