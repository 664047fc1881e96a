from replay.render.labels import apart

AXES = {"xaxis": {}, "yaxis": {}}


def test_labels_of_points_that_coincide_go_to_other_corners_and_those_with_no_room_are_left_out():
    x = y = [1, *[100] * 5]
    labels, places = apart(list("abcdef"), x, y, AXES, (300, 300), order=[5, 4, 3, 2, 1, 0])
    assert labels == ["a", "", "c", "d", "e", "f"] and len(set(places[2:])) == 4
