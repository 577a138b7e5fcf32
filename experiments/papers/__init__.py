"""The ORBIS paper and the credit study, repeated. See docs/papers.md."""
