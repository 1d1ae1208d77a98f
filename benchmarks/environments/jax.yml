channels: [conda-forge, nodefaults]
dependencies:
  - jax=0.10.2
  - jaxlib=0.10.2=cpu*
  - optax
