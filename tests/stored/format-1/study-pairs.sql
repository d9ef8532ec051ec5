PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE design (json TEXT NOT NULL);
INSERT INTO "design" VALUES('{"mode": "pairs", "question": "Which video looks better?", "methods": ["Pulsing", "Ground truth"], "scenes": {"g": {"outputs": {"Pulsing": "/clips/output.mp4", "Ground truth": "/clips/truth.mp4"}, "reference": "/clips/truth.mp4", "width": 80, "height": 48, "frame_rate": 25.0, "frames_used": 10, "frames_shown": 125, "is_cut": false}}, "videos": [{"file": "fffc383c88a86bc7.mp4", "clip": "g", "methods": ["Pulsing", "Ground truth"]}], "notes": ["Too short, so played forwards and backwards in turn: g."]}');
CREATE TABLE raters (token TEXT PRIMARY KEY, name TEXT NOT NULL, folded TEXT NOT NULL UNIQUE);
INSERT INTO "raters" VALUES('3939ecb2d586e23db53d5c98a092cc76','R0','r0');
INSERT INTO "raters" VALUES('01f14736e4ce63b2cad8e2d10ba3b01f','R1','r1');
INSERT INTO "raters" VALUES('630a6742b1ff51c2802c8fb3a51d3773','R2','r2');
CREATE TABLE trials (
    rater TEXT NOT NULL REFERENCES raters, position INTEGER NOT NULL, video INTEGER NOT NULL, swapped INTEGER NOT NULL,
    choice INTEGER, scale REAL, drawn REAL, voted_at TEXT,
    PRIMARY KEY (rater, position)
);
INSERT INTO "trials" VALUES('3939ecb2d586e23db53d5c98a092cc76',0,0,1,1,1.0,1.0,'2027-01-02 19:34:09');
INSERT INTO "trials" VALUES('01f14736e4ce63b2cad8e2d10ba3b01f',0,0,0,1,1.0,1.0,'2027-01-02 19:34:09');
INSERT INTO "trials" VALUES('630a6742b1ff51c2802c8fb3a51d3773',0,0,1,0,1.0,1.0,'2027-01-02 19:34:09');
COMMIT;
