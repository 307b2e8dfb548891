"""UniMPA: a World Expert that predicts the future, and banks of experience that bias the flow."""

from dejavla.methods.unimpa.method import UniMPA

METHOD = UniMPA
