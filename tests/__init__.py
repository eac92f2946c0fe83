from tests import type_hook as type_hook  # jaxtyping imports only the top package of its checker.
