"""Many runs: comparing, sweeping and plotting."""
