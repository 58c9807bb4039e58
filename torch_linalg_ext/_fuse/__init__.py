"""`fuse`: a whole function of small matrices as one kernel. docs/architecture.md has the stages."""
