"""Binary and count responses, fitted on their marginal likelihood."""
