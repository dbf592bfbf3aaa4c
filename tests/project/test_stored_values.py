"""Values that a user has pickled with a release, as in a checkpoint, open whole."""

import base64
import pickle

import attrs

import meshcore

# The list that the test unpacks, pickled by the release at b819977.
RELEASED = """
gASVgAMAAAAAAABdlCiMFW1lc2hjb3JlLl9hY3RvcnMuZ3JpZJSMCVZhbHVlTWVzaJSTlCmBlE59lCiMB192YWx1ZXOUXZQo
SweMFW1lc2hjb3JlLl9iYXNlLmVycm9yc5SMCF9yZWJ1aWxklJOUjAhtZXNoY29yZZSMCUFjdG9yRGllZJSTlIwEZ29uZZSF
lIaUUpR9lGJljApfc2VsZWN0aW9ulIwUbWVzaGNvcmUuX2Jhc2Uuc2hhcGWUjAlTZWxlY3Rpb26Uk5RoFIwFU2hhcGWUk5Qp
gZROfZSMBl9zaXplc5R9lIwCZHCUSwJzc4aUYowIYnVpbHRpbnOUjAVyYW5nZZSTlEsASwJLAYeUUpSGlFKUdYaUYowZbWVz
aGNvcmUuX2FjdG9ycy5wb2xpY2llc5SMB1Jlc3RhcnSUk5QpgZR9lCiMBWxpbWl0lEsFjAZ3aXRoaW6USzyMBXNjb3BllIwE
cmFua5SMCm9uX3Jlc3RhcnSUTnVijBVtZXNoY29yZS5fYmFzZS5jb25maWeUjAZDb25maWeUk5QpgZR9lCiMBWdyYWNllEdA
FAAAAAAAAIwMaG9zdF90aW1lb3V0lEdAPgAAAAAAAIwGd2luZG93lEsJjAx3aW5kb3dfYnl0ZXOUSgAAAAGMBmZhbm91dJRL
CIwQbWF4X21lc3NhZ2Vfc2l6ZZSKBQAAAAAQjARwb2xslEc/Kjbi6xxDLYwEYnVsa5SMBGF1dG+UjApwb29sX2J5dGVzlIoF
AAAAAAGMCWludGVyZmFjZZROjAN0bHOUTowFdHJhY2WUTnViaAiMB0ZhaWx1cmWUk5QpgZR9lChoL0sBjAVhY3RvcpSMAUGU
jAZyZWFzb26UjAdpdCBkaWVklIwJZXhjZXB0aW9ulE51YowVbWVzaGNvcmUuX2FjdG9ycy5ub2RllIwOTm9kZVN0YXRpc3Rp
Y3OUk5QpgZR9lCiMBmFjdG9yc5RLAIwFbGlua3OUSwOMCmJ5dGVzX3NlbnSUTZAQjA5ieXRlc19yZWNlaXZlZJRNmQSMDWNh
c3RzX2Ryb3BwZWSUSwCMDWJ5dGVzX2J5X3BhdGiUfZQojANzaG2USwCMCGN1ZGFfaXBjlEsAjAN1Y3iUSwCMBGxpbmuUSwB1
dWKMGm1lc2hjb3JlLl9hY3RvcnMuZW5kcG9pbnRzlIwFQWN0b3KUk5RlLg==
"""
RELEASED_CAST = """
gASVpQAAAAAAAACMFW1lc2hjb3JlLl9iYXNlLmVycm9yc5SMDVVuZGVsaXZlcmFibGWUk5QpgZR9lCiMBnNlbmRlcpSMAUGU
jAtkZXN0aW5hdGlvbpSMAUKUjARyYW5rlEsBjAZtZXRob2SUjAFmlIwEYXJnc5RLAoWUjAZrd2FyZ3OUfZSMBnJlYXNvbpSM
B2l0IGRpZWSUjAN2aWGUKYwJbWF5YmVfcmFulIl1Yi4=
"""


def test_a_returned_cast_pickled_by_the_release():
    message = pickle.loads(base64.b64decode(RELEASED_CAST))
    assert message == meshcore.Undeliverable("A", "B", 1, "f", (2,), {}, "it died", (), False)


def test_values_pickled_by_the_release():
    results, policy, config, failure, statistics, base = pickle.loads(base64.b64decode(RELEASED))
    assert (results.shape, results[0], repr(results[1])) == ({"dp": 2}, 7, "ActorDied('gone')")
    assert attrs.asdict(policy) == attrs.asdict(meshcore.Restart(limit=5))
    assert config == meshcore.Config(window=9)
    assert failure == meshcore.Failure(1, "A", "it died")
    assert (type(statistics), statistics.links) == (meshcore.NodeStatistics, 3)
    assert base is meshcore.Actor


def test_values_pickled_today():
    config, policy = meshcore.Config(encrypt=False), meshcore.Restart(backoff=2)
    assert pickle.loads(pickle.dumps(config)) == config
    assert pickle.loads(pickle.dumps(policy)).backoff == 2
