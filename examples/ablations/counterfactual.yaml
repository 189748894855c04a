# An overlay, to be given last: Table 5's counterfactual-only row, a linear layer on x - M.
model:
  head:
    class_path: CCDHead
    init_args: {intervention: false, bias: true} # As the plain row has.
