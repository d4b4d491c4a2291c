"""What `log.to` names: the places beside the run folder to which a run's metrics go."""
