"""Training with Trainer, with TRL or in a loop of your own: the rates of the connections, Muon and callbacks."""
