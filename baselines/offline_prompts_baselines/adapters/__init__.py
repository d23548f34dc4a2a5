"""Other libraries' bandit algorithms, as agents. Each needs its extra: vw, mabwiser, coba or contextualbandits."""
