"""The JetNet metrics, and the observables that they use."""
