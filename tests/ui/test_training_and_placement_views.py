def words_on(app):
    return " ".join(element.proto.body for element in app.get("html"))


def test_choosing_layers_changes_the_link_the_transfers_and_the_code(open_page):
    app = open_page("layer-placement")
    app.button_group(key="layers-on-gpu").set_value(["conv3", "conv1"]).run()
    assert not app.exception
    assert "gpu" in app.query_params["conv3"]
    assert "4 transfers" in words_on(app)
    assert any(code.value.count("x.to(") == 4 for code in app.code)


def test_the_fix_replaces_pytorchs_error_with_a_result(open_page):
    app = open_page("layer-placement", preset="no-transfers")
    assert app.code[0].value.startswith("RuntimeError")
    app.toggle(key="fix:layer-placement").set_value(True).run()
    assert not app.exception
    assert "2 transfers" in words_on(app)


def test_a_live_run_of_one_seed_offers_more(open_page):
    app = open_page("training-drift", twin="one-ulp", epochs=3, width=4, depth=1, points=10)
    assert "Live training" in app.info[0].value
    next(button for button in app.button if "three seeds" in button.label).click().run()
    assert not app.exception
    assert "6 runs" in app.info[0].value
