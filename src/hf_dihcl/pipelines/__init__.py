"""Image, text and language-model jobs, from a data source to a trained model, and the comparison of trainers."""
