"""Read users' tables and images, and record where each training row came from. Nothing here imports torch."""
