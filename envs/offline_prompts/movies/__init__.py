"""The movie description benchmark: MovieLens ratings, a frozen LLM and a learned reward simulator."""
