"""Which task next: Automated Curriculum Learning (Graves et al., 2017)."""
