import pytest

from jaxinput import yaml_text


@pytest.mark.parametrize("typed", [True, False])
def test_nested_merge_keys_are_refused_before_they_are_expanded(typed):
    lines = ["a0: &a0 {x: 1}", *(f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}" for n in range(1, 30))]
    for text in ("\n".join(lines), "a: &a [*a]"):
        with pytest.raises(yaml_text.YamlError, match="past the limit of 1 MiB"):
            yaml_text.parse(text, typed=typed)


def test_ordinary_merge_keys_work():
    assert yaml_text.parse("a: &a {x: 1}\nb: {<<: *a, y: 2}", typed=True)["b"] == {"x": 1, "y": 2}


def test_no_break_spaces_are_spaces_except_inside_a_value():
    text = "path:~.~\nnames:\n~~-~a~b~# c\n~~-~'d:~e'\nsize: [1,~2]".replace("~", "\u00a0")
    assert yaml_text.parse(text, typed=True) == {"path": ".", "names": ["a\u00a0b", "d:\u00a0e"], "size": [1, 2]}
