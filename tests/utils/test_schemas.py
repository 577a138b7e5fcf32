import re

import pytest

from lale_orbis.utils import schemas
from lale_orbis.utils.errors import ParameterError
from lale_orbis.utils.schemas import add_parameters_docstring


def test_generated_parameters_precede_other_docstring_sections():
    @add_parameters_docstring("goal")
    def decide(threshold):
        """Decide.

        Examples
        --------
        >>> decide(0.8)
        """

    assert re.findall(r"\n\n(\w+)\n-+\n", decide.__doc__) == ["Parameters", "Examples"]
    assert "\nthreshold : " in decide.__doc__


@pytest.mark.parametrize("name", sorted(path.stem for path in schemas._SCHEMA_DIRECTORY.glob("*.json")))
def test_defaults_satisfy_their_schemas(name):
    for parameter, default in schemas.get_parameter_defaults(name).items():
        assert schemas._create_validator(name, parameter).is_valid(default), parameter


def test_value_equal_to_the_default_with_another_type_is_rejected():
    with pytest.raises(ParameterError, match="intersectional"):
        schemas.check_parameters("goal", {"intersectional": 1})
