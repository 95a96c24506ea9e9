"""IMPALA (Espeholt et al. 2018): actor processes send unrolls to one learner over gRPC."""
