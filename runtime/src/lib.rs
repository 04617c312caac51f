//! An ahead-of-time-compiled LLM inference server.
