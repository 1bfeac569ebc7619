"""What an engine keeps of the tokens that it has computed: who has which block, and the tensors."""
