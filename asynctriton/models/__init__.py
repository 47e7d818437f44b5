"""What runs inside our backend, under Triton's schedulers."""
