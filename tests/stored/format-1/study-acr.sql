PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE design (json TEXT NOT NULL);
INSERT INTO "design" VALUES('{"mode": "acr", "question": "How good does this video look?", "methods": ["Pulsing", "Ground truth"], "scenes": {"g": {"outputs": {"Pulsing": "/clips/output.mp4", "Ground truth": "/clips/truth.mp4"}, "reference": "/clips/truth.mp4", "width": 80, "height": 48, "frame_rate": 25.0, "frames_used": 10, "frames_shown": 125, "is_cut": false}}, "videos": [{"file": "88972900fdf7392a.mp4", "clip": "g", "methods": ["Pulsing"]}, {"file": "e8e3d7600e5882f6.mp4", "clip": "g", "methods": ["Ground truth"]}], "notes": ["Too short, so played forwards and backwards in turn: g."]}');
CREATE TABLE raters (token TEXT PRIMARY KEY, name TEXT NOT NULL, folded TEXT NOT NULL UNIQUE);
INSERT INTO "raters" VALUES('1069eb96354e98e2bd1ea612515f8bba','R0','r0');
INSERT INTO "raters" VALUES('edb787e31c5f5757c745ec537cf16a88','R1','r1');
INSERT INTO "raters" VALUES('315b83f8b92f577641745eb35bd8e624','R2','r2');
CREATE TABLE trials (
    rater TEXT NOT NULL REFERENCES raters, position INTEGER NOT NULL, video INTEGER NOT NULL, swapped INTEGER NOT NULL,
    choice INTEGER, scale REAL, drawn REAL, voted_at TEXT,
    PRIMARY KEY (rater, position)
);
INSERT INTO "trials" VALUES('1069eb96354e98e2bd1ea612515f8bba',0,1,0,5,1.0,1.0,'2027-01-02 19:34:09');
INSERT INTO "trials" VALUES('1069eb96354e98e2bd1ea612515f8bba',1,0,0,2,1.0,1.0,'2027-01-02 19:34:09');
INSERT INTO "trials" VALUES('edb787e31c5f5757c745ec537cf16a88',0,0,0,3,1.0,1.0,'2027-01-02 19:34:09');
INSERT INTO "trials" VALUES('edb787e31c5f5757c745ec537cf16a88',1,1,0,4,1.0,1.0,'2027-01-02 19:34:09');
INSERT INTO "trials" VALUES('315b83f8b92f577641745eb35bd8e624',0,1,0,5,1.0,1.0,'2027-01-02 19:34:09');
INSERT INTO "trials" VALUES('315b83f8b92f577641745eb35bd8e624',1,0,0,2,1.0,1.0,'2027-01-02 19:34:09');
COMMIT;
