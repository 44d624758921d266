"""The one primitive behind every job, and its routing and sharding.

A primitive is needed because the simpler `custom_vmap` with `lax.platform_dependent` gathers
sharded inputs. Here a reduced axis that is split among devices costs one small all-reduce.
"""
