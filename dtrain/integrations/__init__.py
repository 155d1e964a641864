"""Estimators for other libraries' models, written on dtrain's public interface. `dt.fit` has the table of them."""
